"""What each key may use and has used. Ingresses count, and the manager's ledger adds them up."""

from serve_app.accounts.accounts import Accounts

__all__ = ["Accounts"]
