apiVersion: v2
name: tokenyard
description: Disaggregated LLM serving behind the OpenAI API
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
