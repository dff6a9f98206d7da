"""The composite Nemotron-H Omni model. This file imports nothing, because AutoModel's registry needs only `config`."""
