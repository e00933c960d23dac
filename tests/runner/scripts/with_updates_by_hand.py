import sys

from common import F, batches, network, print_bits

model = network("--broken" in sys.argv)
for x, y in batches(16):
    model.zero_grad()
    F.cross_entropy(model(x), y).backward()
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad
print_bits(model)
