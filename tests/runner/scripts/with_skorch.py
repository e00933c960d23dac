import sys

import skorch
from common import X, Y, network, nn, print_bits

module = network("--broken" in sys.argv)
classifier = skorch.NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss, lr=0.1, max_epochs=5, verbose=0)
print_bits(classifier.fit(X, Y).module_)
