"""The Plan: every decision about a kernel on a machine, and the rules that it must obey."""
