apiVersion: v2
name: understudy
description: Makes an application that was written to run once highly available, unchanged
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecar containers.
kubeVersion: ">=1.30.0-0"
