import sys

import torch
from common import F, adam, batches, descend, network, print_bits

generator, critic = network(), network("--broken" in sys.argv)
generator_optimizer, critic_optimizer = adam(generator), adam(critic)
for real, _ in batches(16):
    fake = F.pad(generator(torch.randn_like(real)), (0, 5))
    descend(critic_optimizer, F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean())
    descend(generator_optimizer, F.softplus(-critic(fake)).mean())
print_bits(generator, critic)
