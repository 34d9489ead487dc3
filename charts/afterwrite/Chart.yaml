apiVersion: v2
name: afterwrite
description: Triggers that run after the write, outside the database
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars are on by default from here.
kubeVersion: ">=1.29.0-0"
