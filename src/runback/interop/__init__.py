"""Moves runs into and out of a store: importers, bundles, copies and OpenTelemetry export."""
