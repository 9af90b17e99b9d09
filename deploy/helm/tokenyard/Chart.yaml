apiVersion: v2
name: tokenyard
description: Disaggregated LLM serving behind the OpenAI API
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
