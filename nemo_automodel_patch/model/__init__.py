"""The composite Nemotron-H Omni model. Importing this package loads nothing, since the registry needs only `config`."""
