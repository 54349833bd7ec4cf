"""Holds a call for a person, and keeps the policy from being bypassed."""
