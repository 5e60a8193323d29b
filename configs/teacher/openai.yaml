model: gpt-6-luna
url: https://api.openai.com/v1
