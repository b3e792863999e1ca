"""OpenTelemetry spans, if they are turned on."""
