"""The native libraries, their options, and reports of what they ran."""
