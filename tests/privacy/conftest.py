from tests.support.audit import audit, folder

__all__ = ["audit", "folder"]
