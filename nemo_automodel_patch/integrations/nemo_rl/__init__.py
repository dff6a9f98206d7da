"""The integration with NeMo-RL: a message carries its sources, and the learner's media are made from them once.

`gym`, `video`, `loader` and `prompts` put the `sources` on a message. `flatten` makes the media when messages become
a learner's batch. On the driver, `policy` sends each batch through the `gate`, which checks its `rows` and raises or
masks. `route` predicts which `protections` a job gets, and `claim` confirms them.
"""
