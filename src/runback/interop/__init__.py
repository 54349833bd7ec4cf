"""Runs on their way in and out: importers, bundles, copies, and OpenTelemetry export."""
