"""The Kafka implementation of the bus. Import it lazily: aiokafka and FastStream load slowly."""
