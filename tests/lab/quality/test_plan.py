from hypothesis import given
from hypothesis import strategies as st

from akv.lab.quality.plan import Append, Fork, Question, Return, Score, plan
from akv.system.cache import History, Operation

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=6)


@st.composite
def cases(draw):
    tokens = draw(TOKENS)
    indices = sorted(draw(st.sets(st.integers(1, len(tokens)), max_size=2)))
    operations = [Operation(index, ((index - 1, index),), draw(st.booleans())) for index in indices]
    return History(tokens, operations), draw(TOKENS)[:2]


def follow(steps):
    """What came before each reply, how many tokens were computed, and the most states that were alive at once."""
    past, forks, predicts, answers, computed, deepest = [], [], False, {}, 0, 0
    for step in steps:
        if isinstance(step, Fork):
            forks.append((past, predicts))
            deepest = max(deepest, len(forks))
        elif isinstance(step, Return):
            past, predicts = forks.pop()
        elif isinstance(step, Operation):
            past = [*past, step]
        else:
            if isinstance(step, Score):
                assert predicts
                assert step.key not in answers
                answers[step.key] = past, step.tokens.tolist()
            past, predicts = past + step.tokens.tolist(), isinstance(step, Append)
            computed += len(step.tokens)
    return answers, computed, deepest + 1


@given(st.lists(cases(), max_size=15))
def test_every_reply_is_scored_once_after_exactly_its_own_history(drawn):
    questions, expected = {}, {}
    for history, reply in drawn:
        question = Question(history, reply)
        past = [x for edge in history.edges() for x in ([edge] if isinstance(edge, Operation) else edge.tolist())]
        assert expected.setdefault(question.key, (past, reply)) == (past, reply)
        questions[question.key] = question
    assert follow(plan(list(questions.values())))[0] == expected


def test_a_history_that_only_grows_is_computed_once_in_one_state():
    tokens = list(range(3000))
    operations = [Operation(index, ((index - 20, index - 15),), True) for index in range(100, 3000, 100)]
    questions = [
        Question(History(tokens[:n], [o for o in operations if o.index <= n]), tokens[n : n + 5])
        for n in range(10, 3000, 10)
    ]
    assert follow(plan(questions))[1:] == (2995, 1)


def test_an_edited_text_is_computed_from_the_edit_with_one_copy_of_the_state():
    questions = [Question(History([0] * n + [n] * 10), [1, 2]) for n in range(1, 100)]
    assert follow(plan(questions))[1:] == (99 + 99 * 12, 2)
