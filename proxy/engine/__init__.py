"""What is known of vLLM: its failures, features, metrics and command line."""
