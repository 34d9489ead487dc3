apiVersion: v2
name: afterwrite
description: Triggers that run after the write, outside the database
type: application
version: 0.2.0
appVersion: 0.2.0
# Native sidecars are on by default from here.
kubeVersion: ">=1.29.0-0"
