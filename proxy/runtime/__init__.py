"""What any of Lifeline's processes needs: logs, metrics, listening sockets and the care of tasks."""
