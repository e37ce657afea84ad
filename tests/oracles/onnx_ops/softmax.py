import jprim

NODES = {"Softmax": jprim.softmax, "LogSoftmax": jprim.log_softmax}
