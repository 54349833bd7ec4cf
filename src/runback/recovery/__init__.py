"""Resumes runs, rolls them back, and records people's decisions about them."""
