import pytest

from trainmedic.redaction import Redactor

SECRET = "Zq7x41Lm9Kp2Ws8Rt5Yv3Bn6"
LEAKS = [
    "--hf_token SECRET",
    "--hub-token=SECRET",
    "['train.py', '--api_key', 'SECRET', '--lr', '1']",
    "--wandb-key SECRET",
    "--password 'SECRET and more'",
    "HF_TOKEN=SECRET python train.py",
    "export aws_secret_access_key=SECRET",
    "WANDB_API_KEY: SECRET",
    "PGPASSWORD=SECRET",
    "HF_TOKEN_WRITE=SECRET",
    "os.environ['HF_TOKEN'] = 'SECRET'",
    'wandb.login(key="SECRET")',
    "hf_token ........ SECRET",
    "password    = b'SECRET'",
    r"{\"api_key\": \"SECRET\"}",
    "sshpass -p SECRET ssh node1",
    "DB_PASS=SECRET",
    "MY_SERVICE_KEY=SECRET",
    '{"token": "SECRET", "lr": 1}',
    "Namespace(use_auth_token='SECRET')",
    "logger.wandb.apiKey=SECRET",
    "https://alice:SECRET@host.example/repo.git",
    "redis://:SECRET@cache:6379",
    "postgres://bob:p@SECRET@db/train",
    "https://SECRET@host.example/repo.git",
    "https://host.example/f?sv=1&sig=SECRET&x=2",
    "https://host.example/f?access_token=SECRET",
    "https://host.example/f?X-Amz-Signature=SECRET",
    "Authorization: Bearer SECRET",
    "curl -s -u bob:SECRET https://host.example",
    "wandb login SECRET",
    "invalid user token hf_SECRET",
    "ghp_SECRET",
    "sk-SECRET",
]
HARMLESS = [
    "--max_tokens 4096 --tokenizer gpt2 --tokens-per-sample 512",
    "eos_token=</s> pad_token: <pad> seen_tokens=9000",
    "hub_token=None use_auth_token=True",
    "Missing key(s) in state_dict: token_embedding.weight",
    "https://host.example:8080/path/a@b",
    "store_based_barrier_key:1",
    "the forward pass: 20 ms",
    "/data/task-0123456789abcdefghijklmnop/x",
]


@pytest.mark.parametrize("leak", LEAKS)
def test_secret_reaches_no_report(leak, explain):
    text = leak.replace("SECRET", SECRET)
    for padding in range(0, 260, 9):  # wherever the summary or the evidence is cut
        report = explain(f"ValueError: {'a' * padding} {text}\n")
        assert report.cause == "user-exception"
        assert SECRET[:6] not in report.to_json()
        assert SECRET[-6:] not in report.to_json()


@pytest.mark.parametrize("text", HARMLESS)
def test_ordinary_text_is_kept(text):
    assert Redactor().text(text) == text


def test_a_known_secret_is_masked_wherever_it_turns_up():
    redactor = Redactor(
        ["train.py", "--password", "hunter22"], {"MY_TOKEN": "opensesame", "PWD": "/srv/job"}
    )
    assert redactor.text("bad hunter22 or opensesame in /srv/job") == "bad *** or *** in /srv/job"


def test_a_secret_with_spaces_in_a_command():
    command = ["a.py", "--password=correct horse battery"]
    assert Redactor(command).command(command) == ["a.py", "--password=***"]


def test_short_secret_in_a_command():
    assert Redactor().command(["a.py", "--token", "x1", "--lr", "3"]) == [
        "a.py",
        "--token",
        "***",
        "--lr",
        "3",
    ]
