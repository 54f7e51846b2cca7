"""Model-written beginnings for the requests that a model makes up. None is from a benchmark."""

# An empty one leaves the subject and the language to the model.
OPENINGS = (
    *("What", "What is", "What is the", "What are", "What does", "What do", "Which", "Who", "Who was", "When", "Where"),
    *("Why", "Why do", "How", "How do", "How do I", "How can I", "How many", "How much", "Is", "Is it", "Are", "Does"),
    *("Can you", "Could you", "Should I", "Do you", "I", "I am", "I need", "I have", "My", "Please", "Hi,", "If", "In"),
    *("Write", "Write a", "Write a short", "Create", "Give me", "List", "Name", "Explain", "Describe", "Tell me"),
    *("Summarize", "Rewrite", "Translate", "Compare", "Suggest", "Calculate", "Answer", "Your answer", "The", "A"),
    *("",) * 4,
)
# The model completes one of these after a request, to say how that is to be answered.
CONDITIONS = (
    *("Your answer must", "Your response should", "The answer should have", "Make sure to", "Be sure to include"),
    *("Use", "Include", "Do not", "Start with", "Format it as", "Write it in", "Keep it", "First,", "Answer with"),
)
SYSTEM_PROMPTS = (
    "You are a helpful assistant.",
    "Answer briefly.",
    "You are a patient teacher.",
    "Reply in a formal tone.",
)
# Each tool's name, purpose and argument, a request's beginning, and the argument and result of a call.
TOOLS = (
    ("get_weather", "Get the weather in a city.", "city", "What is the weather in", "Lisbon", "18°C, light rain"),
    ("search_web", "Search the web.", "query", "Search for", "tide times", "High tide is at 14:05."),
    ("calculate", "Evaluate an arithmetic expression.", "expression", "Calculate", "17 * 23", "391"),
    ("set_reminder", "Remind the user of something.", "text", "Remind me to", "water the plants", "Reminder set."),
)

# An encoder-decoder writes a text about a subject, and is then given a task on that text.
SUBJECTS = (
    "animals, the weather, a film, food, a city, history, music, science, sport, a book, travel, school, health, "
    "a family, money, computers, the sea, space, a job, a country, plants, art, numbers, a shop, cars, language"
)
QUESTIONS = ("Write a question about {}.", "Ask a trivia question about {}.")
SENTENCES = ("Write a sentence about {}.", "Write a short review of {}.")
ON_QUESTIONS = ("{}", "Answer this question: {}", "Q: {} A:", "{} Explain your reasoning.", "Please answer. {}")
ON_SENTENCES = (
    *(
        "Translate to German: {}",
        "Translate to French: {}",
        "Summarize: {}",
        "Paraphrase: {}",
        "What is this about? {}",
    ),
    *("Is this positive or negative? {}", "{} What happens next?", "Is this true? {}", "Write a title for this: {}"),
)
