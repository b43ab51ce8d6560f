apiVersion: v2
name: kvstore
description: A Dynamo-style distributed key-value store with transactions and DynamoDB's API
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
