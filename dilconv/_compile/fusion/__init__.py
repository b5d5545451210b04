"""The parts of `fuse(model)`, from the bottom up.

copying     a copy of a model that shares nothing with it
values      stand-ins for tensors, which record what is done to them in a torch.fx graph
guards      the facts about Python objects on which a graph depends
sandbox     runs a `forward` where it can change nothing, and can read only under a guard
tracing     a module's `forward` as a graph, and how far that graph can be trusted
statistics  a batch norm as a scale and a shift
layers      runs a chain (convolution, norm, sum, activation) as one op
chains      finds the chains of a graph
shortcut    stands in for a `forward` for as long as its guards hold
keys        saves and loads folded weights
"""
