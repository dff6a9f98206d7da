"""Gives each message of a rollout the media that the generator saw, on NeMo-RL's Gym path and on its plain path."""
