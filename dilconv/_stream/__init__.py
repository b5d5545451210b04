"""Turns an offline model into a stream. Each module depends only on those above it.

graph, tracer         one run of the model on shapes alone, as a graph of ATen calls
spellings, layers,
spectra               calls that the tracer records as simpler ones
formulas, branches    the lengths at which the model's Python code takes another branch
survey                runs at those lengths and others: which axes are time, and how long each is
lowering, rules       each call as steps on time-major frames, or the reason why it cannot stream
integers, fusion      the stream's type, and fewer steps
schedule, words       ring sizes, and the steps as the native engine reads them
blueprint, traced     what a stream's clones share: read from words, or made from a model
live                  the Stream that users hold
short_signals, making `dilconv.stream`
"""
