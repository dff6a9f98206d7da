"""NeMo-RL, from rollout to loss, with one file or folder for each kind of process.

`generator` reports what vLLM really used. `rollouts` reconciles each message's pixels and puts their record beside
them; a misfit is only noted there, since NeMo-RL swallows or retries a failed rollout. `driver` raises or masks once
it holds the whole batch, and `learners` hands the record to `forward`, which checks it.
"""
