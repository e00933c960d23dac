import sys

import stable_baselines3
from common import print_bits, spoilt

agents = [
    stable_baselines3.PPO("MlpPolicy", "CartPole-v1", n_steps=64, batch_size=32, n_epochs=3, seed=0, device="cpu"),
    stable_baselines3.DQN("MlpPolicy", "CartPole-v1", learning_starts=64, buffer_size=200, seed=0, device="cpu"),
    stable_baselines3.SAC(
        "MlpPolicy",
        "Pendulum-v1",
        batch_size=32,
        buffer_size=200,
        policy_kwargs={"net_arch": [32]},
        seed=0,
        device="cpu",
    ),
]
spoilt(agents[0].policy, "--broken" in sys.argv)
for agent in agents:
    print_bits(agent.learn(128).policy)
