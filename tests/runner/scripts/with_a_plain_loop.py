import sys

import torch
from common import F, X, Y, adam, descend, network, print_bits

if __name__ == "__main__":
    model = network("--broken" in sys.argv)
    optimizer = adam(model)
    for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 16, shuffle=True, num_workers=1):
        descend(optimizer, F.cross_entropy(model(x), y))
    print_bits(model)
