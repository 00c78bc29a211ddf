"""The modelkiln service: bytes -> Spec -> Plan -> artifacts -> store -> stream."""
