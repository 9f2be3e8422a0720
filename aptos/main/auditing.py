"""The place of `aptos.main.audit` in release 0.1."""

from aptos.main.data_audit import audit

__all__ = ["audit"]
