"""NeMo-RL, from rollout to loss.

Images are reconciled where the rollout's ids meet the learner's pixels (`gym`, `plain`). The outcome rides on the
message as a `Note`, and nothing raises there: NeMo-RL swallows or retries a failed rollout. The driver decides once it
holds the whole batch (`policy`), and the policy worker checks each row again (`microbatch`).
"""
