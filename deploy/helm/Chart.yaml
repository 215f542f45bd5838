apiVersion: v2
name: tocsin
description: A self-hosted notification platform, on your Kafka and PostgreSQL.
type: application
version: 0.1.0
appVersion: 0.1.0
