"""The plans, move rules and errors that all tools share, and the interfaces of formats, backends and storage."""
