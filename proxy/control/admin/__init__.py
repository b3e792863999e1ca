"""The admin API: what operators may see and do, and the guards in front of it."""
