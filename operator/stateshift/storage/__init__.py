"""The interfaces of `core.storage`, implemented on AWS and Kubernetes."""
