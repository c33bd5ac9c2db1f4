apiVersion: v2
name: toolway
description: One MCP endpoint through which an agent reaches thousands of tools.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
