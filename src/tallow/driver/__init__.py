"""What back ends share and no op is known to: devices, steps, queues, pools and caches."""
