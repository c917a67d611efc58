apiVersion: v2
name: hawser
description: Hawser's shore. It needs a PostgreSQL, a Temporal and the business MySQL.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
