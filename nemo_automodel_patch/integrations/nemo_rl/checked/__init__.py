"""Jobs of a `Family` that is not strict. They also run without this package, so only a certain misfit stops one.

vLLM sizes their images with the learner's own processor, so no pixels are reproduced and no record travels.
`pictures` gives both sides the same picture, `rows` and `gate` check each row on the driver, and `route` says so.
No worker needs the package for any of this.
"""
