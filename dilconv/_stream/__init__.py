"""Turns an offline model into a stream.

    tracer, graph    one run of the model on shapes alone, as a graph of ATen calls
    spellings        calls that it records as simpler ones
    survey           runs at many lengths: which axes are time, and how long each one is
    lowering, rules  each call as steps on time-major frames, or the reason why it cannot stream
    fusion           fewer steps
    schedule         ring sizes, latency and receptive field
    blueprint        the steps, handed to the native engine
    live             the Stream that users hold

Only `live` is imported with the package.
"""
