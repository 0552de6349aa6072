"""Binary array formats."""
