"""Offers a store to a coding agent over the Model Context Protocol."""
