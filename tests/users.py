"""A users' file with one user of each kind, and how each of them connects."""

from clusters import SECRET, secret_file

# Each user's prefix, and whether it may write. The long prefix is compared in another way.
RULES = {"web": (b"web:", True), "viewer": (b"web:", False), "report": (b"", False),
         "loader": (b"", True), "deep": (b"web:a-long-prefix:", True)}
ADMIN = ""


def secret_of(user):
    return f"the secret of the user {user}".encode() if user else SECRET


def rule_of(user):
    return RULES[user] if user else (b"", True)


class Users:
    def __init__(self, directory):
        self.directory = directory
        self.file = directory / "users.conf"
        self.settings = {"auth.secret_file": self.secret_file(ADMIN), "auth.users_file": self.file}
        self.write(RULES)

    def secret_file(self, user):
        path = self.directory / (f"{user}.secret" if user else "secret")
        return path if path.exists() else secret_file(self.directory, secret_of(user), path.name)

    def write(self, rules, more=""):
        """`more` is further fields for every user."""
        groups = [f'{{ name = "{user}"; secret_file = "{self.secret_file(user)}"; {more}\n'
                  f'  prefix = "{prefix.decode()}"; read_only = {str(not writes).lower()}; }}'
                  for user, (prefix, writes) in rules.items()]
        self.file.write_text("users = (\n" + ",\n".join(groups) + "\n);\n")

    def env(self, user):
        return {"KVD_USER": user, "KVD_SECRET_FILE": self.secret_file(user)}

    def keywords(self, user):
        return {"user": user, "secret_file": self.secret_file(user)}
