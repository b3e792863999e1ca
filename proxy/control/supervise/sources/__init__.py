"""Follows the logs of engines that are not Lifeline's children."""
