"""Where a rollout's ids meet the learner's pixels: on the Gym path, and on the plain one."""
