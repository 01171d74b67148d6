class Inspector:
    def __init__(self, gateway):
        pass

    def add(self, report):
        pass

    def settle(self, report):
        pass

    def add_routes(self, app, add):
        pass
