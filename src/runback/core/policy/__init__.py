"""The rules for what a call may do: approvals, denials and containment."""
