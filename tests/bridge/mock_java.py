"""A mock of the Java GUI's pycromanager server, on a free loopback port. It forwards calls to an in-process core."""

import threading

import zmq

STRING = "java.lang.String"
QUERIES = ("getProperty", "isPropertyReadOnly", "hasPropertyLimits", "getPropertyLowerLimit", "getPropertyUpperLimit")
API = [{"name": name, "arguments": [STRING] * 2, "return-type": STRING} for name in QUERIES] + [
    {"name": "setProperty", "arguments": [STRING, STRING, java_type], "return-type": "void"}
    for java_type in ("boolean", "int", "float", "double", STRING)
]
CORE = {"class": "mmcorej.CMMCore", "hash-code": "1", "interfaces": [], "fields": [], "api": API}


class JavaServer(threading.Thread):
    def __init__(self, core):
        super().__init__()
        self.core, self.stop_event = core, threading.Event()
        self.socket = zmq.Context.instance().socket(zmq.REP)
        self.port = self.socket.bind_to_random_port("tcp://127.0.0.1", min_port=20000)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop_event.set()
        self.join()

    def run(self):
        while not self.stop_event.is_set():
            if self.socket.poll(20):
                self.socket.send_json(self.handle_request(self.socket.recv_json()))
        self.socket.close(linger=0)

    def handle_request(self, request):
        match request["command"]:
            case "connect":
                return {"type": "none", "version": "5.1.0"}
            case "get-constructors":
                return {"api": [{"name": CORE["class"], "arguments": []}]}
            case "constructor":
                return {"type": "unserialized-object", **CORE}
            case "run-method":
                try:
                    value = getattr(self.core, request["name"])(*request["arguments"])
                except Exception as error:
                    return {"type": "exception", "value": str(error)}
                return {"type": "primitive", "value": str(value) if request["name"] == "getProperty" else value}
        return {"type": "null"}
