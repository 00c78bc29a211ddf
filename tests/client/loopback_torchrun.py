"""torchrun, with its store on loopback. Left to itself it listens on every interface, whatever --master-addr says."""

import socket
import sys

from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
# torchrun joins a multi-tenant store that its process already has on that port.
store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
