"""nginx as a plain round-robin balancer."""

from pathlib import Path

from tests.support.gateway import Process, free_port, is_listening
from tests.support.needs import program


class Balancer(Process):
    """It passes a request to the next worker only if the first refused the connection."""

    def __init__(self, ports, folder):
        self.port = free_port()
        servers = " ".join(f"server 127.0.0.1:{port} max_fails=0;" for port in ports)
        temporary = " ".join(
            f"{use}_temp_path {folder};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        config = Path(folder, "nginx.conf")
        config.write_text(f"""
            daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr; events {{}}
            http {{
                access_log off; client_max_body_size 0; keepalive_requests 1000000; {temporary}
                upstream workers {{ {servers} keepalive 64; keepalive_requests 1000000; }}
                server {{
                    listen 127.0.0.1:{self.port};
                    location / {{
                        proxy_pass http://workers;
                        proxy_http_version 1.1;
                        proxy_set_header Connection "";
                        proxy_set_header Host $http_host;
                    }}
                }}
            }}
        """)
        super().__init__([program("nginx"), "-e", "stderr", "-c", config], folder)
        self.expect(lambda: is_listening(self.port))
